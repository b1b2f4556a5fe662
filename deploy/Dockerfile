# From the repository's root:
#   docker build -f deploy/Dockerfile -t jaxllm .                  # or with --build-arg EXTRAS=otel,cuda12
#   docker run -p 8000:8000 -e JAXLLM_API_KEY -v jaxllm:/var/cache/jaxllm --stop-timeout 45 jaxllm
ARG BASE=python:3.12-slim-bookworm

FROM $BASE AS builder
RUN apt-get update && apt-get install --yes --no-install-recommends g++
ARG EXTRAS=otel
COPY . /src
RUN python -m venv /opt/jaxllm && /opt/jaxllm/bin/pip install --no-cache-dir "/src${EXTRAS:+[$EXTRAS]}"

FROM $BASE
RUN useradd --uid 10001 --user-group --create-home jaxllm && install -d -o jaxllm -g jaxllm /var/cache/jaxllm
COPY --from=builder /opt/jaxllm /opt/jaxllm
ENV PATH=/opt/jaxllm/bin:$PATH XDG_CACHE_HOME=/var/cache HF_HOME=/var/cache/jaxllm/huggingface
USER 10001:10001
# An install goes on if the kernels fail to compile. An image must not.
RUN python -c "from jaxllm.kernels.native.library import chosen_path; print(chosen_path())"
VOLUME /var/cache/jaxllm
EXPOSE 8000 50051
ENTRYPOINT ["jaxllm"]
CMD ["serve", "--host=0.0.0.0", "--log-format=json"]
