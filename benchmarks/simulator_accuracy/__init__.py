"""The same jobs on real Ray and in the simulator, under Heliostat and under Ray's autoscaler."""
