"""The gRPC protocol, as both Client and the server speak it."""
