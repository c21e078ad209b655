"""OpenTelemetry traces. Only a router with `--otlp-traces-endpoint` imports this folder."""
