# From the top of the checkout: docker build -f deploy/Dockerfile -t REGISTRY/usher:0.1.0 .
FROM docker.io/library/rust:1.95-trixie AS build
RUN rustup target add wasm32-unknown-unknown
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    binary=$(deploy/build-static.sh) && cp "$binary" /usher

# Certificate authorities and a user, and no shell.
FROM gcr.io/distroless/static-debian13:nonroot
COPY --from=build /usher /usr/local/bin/usher
COPY LICENSE /usr/share/doc/usher/LICENSE
# By number, so that the kubelet can tell that it is not root.
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/usher"]
