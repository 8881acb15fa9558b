"""A plugin of vLLM's that only saves time."""


def register():
    # vLLM's own class. Given by name, it would be inspected in one more slow process.
    from vllm import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
