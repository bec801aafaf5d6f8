"""What this job may use of the machine: cores, memory, ranks and the accelerator."""
