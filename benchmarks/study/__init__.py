"""The study of the defaults: which rate, which init, and what joining the two skills costs."""
