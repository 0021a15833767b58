import os

os.environ.setdefault("PJRT_DEVICE", "CPU")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # or torch_xla may ask a cloud's metadata server
