"""What compiled code runs on: its cache, SIMD vectors, threads, memory and noise."""
