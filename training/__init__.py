"""What runs inside a rank, and its launcher. Neither imports Prefect or MLflow."""

__all__: list[str] = []
