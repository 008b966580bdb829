"""The compiled inner loops. Their Cython and C sources are in cext/."""
