"""What runs inside a job. Shipped to the cluster with every run, so imports are relative."""
