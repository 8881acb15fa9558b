"""Spark-X2.5, which neither transformers nor vLLM implements."""

from transformers import AutoConfig

from stagemesh_services.models.spark.config import SparkConfig

# With this, transformers and vLLM read the checkpoint without asking to run its code.
AutoConfig.register(SparkConfig.model_type, SparkConfig, exist_ok=True)
