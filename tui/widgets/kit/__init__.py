"""The parts that widgets are made of. None knows about runs or devices."""
