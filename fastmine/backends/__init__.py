"""The back ends: each is a module that implements `protocol.Backend`."""
