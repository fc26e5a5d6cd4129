"""The parts of the benchmarks that `make bench` and its neighbours run."""
