"""What a viewer can know of a run and of the machine, and how it gets there. No failure here stops a run."""
