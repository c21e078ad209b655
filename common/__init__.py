"""What every process needs: errors, sockets, and the limits of its machine."""
