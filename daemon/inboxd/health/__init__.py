"""What is wrong: one list of problems, which `status`, `why`, `doctor` and the others filter."""
