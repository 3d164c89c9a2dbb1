"""Everything that an accelerator is wanted for, in one command that also runs on a CPU."""
