"""The gRPC contracts: .proto files, and the stubs that `make stubs` generates from them."""
