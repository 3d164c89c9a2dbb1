"""The engines that generate tests, with their mutators, oracles and confirmation."""
