"""What Slicewise relies on in the pinned release of vLLM. tests/contract/vllm checks it against that release."""

import os

VERSION = "0.32.0"
PYTHON = os.environ.get("SLICEWISE_TEST_VLLM_PYTHON")
"""The Python of an environment that has that release, built for the CPU. Without it, the checks are skipped."""

SWITCH = "switch"
TOOL_PARSERS = [
    *("deepseek_v3", "deepseek_v31", "deepseek_v32", "deepseek_v4", "functiongemma", "gemma4", "glm45", "granite"),
    *("granite4", "hermes", "kimi_k2", "lfm2", "llama3_json", "llama4_pythonic", "minimax_m2", "mistral", "olmo3"),
    *("openai", "qwen3_coder", "seed_oss"),
]
REASONING_PARSERS = [
    *("deepseek_r1", "deepseek_v3", "deepseek_v4", "gemma4", "glm45", "minimax_m2", "olmo3", "openai_gptoss"),
    *("qwen3", "seed_oss"),
]
# Each flag is a switch, or has a list of choices, or takes a value of a type.
FLAGS = {
    "allowed-media-domains": str,
    "config": str,
    "convert": ["embed", "classify"],
    "default-chat-template-kwargs": str,
    "disable-fastapi-docs": SWITCH,
    "disable-uvicorn-access-log": SWITCH,
    "distributed-executor-backend": ["mp", "uni"],
    "dtype": ["float32", "float16", "bfloat16"],
    "enable-auto-tool-choice": SWITCH,
    "enable-lora": SWITCH,
    "enable-prompt-tokens-details": SWITCH,
    "enforce-eager": SWITCH,
    "gpu-memory-utilization": float,
    "headless": SWITCH,
    "host": str,
    "kv-cache-memory-bytes": int,
    "master-addr": str,
    "max-cpu-loras": int,
    "max-lora-rank": ["32"],
    "max-loras": int,
    "max-model-len": ["auto"],
    "max-num-batched-tokens": int,
    "max-num-queued-reqs": int,
    "max-num-seqs": int,
    "model": str,
    "nnodes": int,
    "no-enable-lora": SWITCH,
    "node-rank": int,
    "pipeline-parallel-size": int,
    "port": int,
    "reasoning-parser": REASONING_PARSERS,
    "runner": ["generate", "pooling"],
    "served-model-name": str,
    "shutdown-timeout": int,
    "tensor-parallel-size": int,
    "tool-call-parser": TOOL_PARSERS,
    "trust-remote-code": SWITCH,
}
VARIABLES = [
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    "VLLM_CACHE_ROOT",
    "VLLM_CPU_KVCACHE_SPACE",
    "VLLM_CPU_OMP_THREADS_BIND",
    "VLLM_ENGINE_READY_TIMEOUT_S",
    "VLLM_HOST_IP",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE",
    "VLLM_MAX_N_SEQUENCES",
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS",
    "VLLM_NO_USAGE_STATS",
    "VLLM_RPC_BASE_PATH",
]
METRICS = [
    "vllm:kv_cache_usage_perc",
    "vllm:num_preemptions_total",
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:prefix_cache_hits_total",
    "vllm:prefix_cache_queries_total",
    "vllm:request_prefill_time_seconds_sum",
]
