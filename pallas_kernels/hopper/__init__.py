"""What the Hopper attention kernels share."""
