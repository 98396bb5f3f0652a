"""The version. It is not read from the package's metadata, which a plain copy does not have."""

VERSION = "0.1.0"
