"""A thin typed layer over libfabric, for the process that holds the endpoint. Failures raise FabricError."""
