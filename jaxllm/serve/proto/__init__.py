"""The gRPC contract, and modules for users' own clients. `make proto` generates the code."""
