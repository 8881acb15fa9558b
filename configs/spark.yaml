# Spark-X2.5, with the sampling that its makers recommend and room to reason.
name: spark
stages:
  spark:
    uses: spark
    model: XHToken/Spark-X2.5-1.7B
    cpu_weights: int8
    params: {temperature: 1.0, top_p: 0.95, top_k: 0, max_tokens: 8192}
    output: text
