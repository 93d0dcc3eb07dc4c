"""All communication between the data-parallel ranks, and the control of DDP and FSDP."""
