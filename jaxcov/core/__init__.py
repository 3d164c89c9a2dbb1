"""What every other folder uses: errors, settings, files, the domain of an input, and the engine protocol."""
