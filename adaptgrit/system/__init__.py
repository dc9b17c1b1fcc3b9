"""The machine: its devices and their memory, and the processes of a distributed run."""
