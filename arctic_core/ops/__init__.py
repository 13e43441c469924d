"""The ops that a client sends, and the transport that delivers them. The engine is named only in types."""
