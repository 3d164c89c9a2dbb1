"""Loads and checks a job's models, data, profile and settings before any work starts."""
