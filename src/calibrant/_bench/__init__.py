"""The benchmarks behind `calibrant bench`. The library never imports this package."""
