"""The parts with which `auto` searches for inputs on which two models differ."""
