"""The routes under /v1, for built models: OpenAI's API, reranking and /v1/run."""
