"""A script that holds a private Ray until it is terminated, or its owner has gone."""

import os
import sys
import time

if __name__ == "__main__":
    import ray

    reply = os.dup(1)
    os.dup2(2, 1)  # or Ray's processes would hold the owner's pipe open, and could fill it
    ray.init(address="local", include_dashboard=False, log_to_driver=False)
    os.write(reply, f"\naddress {ray.get_runtime_context().gcs_address}\n".encode())
    while os.getppid() == int(sys.argv[1]):  # a closed pipe would not tell, as the owner's forks keep it open
        time.sleep(0.2)
