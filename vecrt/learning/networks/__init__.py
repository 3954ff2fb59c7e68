"""`TorchArchitecture` and the modules that it builds from spaces."""
