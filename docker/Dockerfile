# The CPU image. From the repository root:
#   docker build -f docker/Dockerfile -t icd-server .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked && cp target/release/icd /icd

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /models icd \
    && install -d -o icd -g icd /models
COPY --from=build /icd /usr/local/bin/icd
USER 10001:10001
ENV HF_HOME=/models ICD_HOST=0.0.0.0 ICD_PORT=8000
VOLUME /models
EXPOSE 8000
# The first start downloads the model.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m \
    CMD curl -fsS --noproxy '*' "http://127.0.0.1:${ICD_PORT}/ready" || exit 1
# Process 1 ignores signals that it has no handler for, so without tini a download could not be interrupted.
ENTRYPOINT ["tini", "--", "icd"]
CMD ["serve"]
