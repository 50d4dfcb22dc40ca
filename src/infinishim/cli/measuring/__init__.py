"""What `infinishim bench` and the scripts in benchmarks/ share: workloads, their tensors, and timers."""
