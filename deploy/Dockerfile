# From the top of the checkout: docker build -f deploy/Dockerfile -t REGISTRY/usher:0.1.0 .
# For other machines than this one, add --platform linux/amd64, linux/arm64 or both.

FROM docker.io/library/rust:1.95-trixie AS build
WORKDIR /src
COPY . .
# Only downloads are cached. Cargo judges its own output by the times of files, and so could keep an old binary.
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    binary=$(deploy/build-static.sh) && \
    install -D "$binary" /image/usr/local/bin/usher && \
    install -D -m 644 LICENSE /image/usr/share/doc/usher/LICENSE && \
    install -D -m 644 /etc/ssl/certs/ca-certificates.crt /image/etc/ssl/certs/ca-certificates.crt && \
    install -d -m 1777 /image/tmp

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/local/bin
WORKDIR /tmp
# By number, so that the kubelet can tell that it is not root.
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/usher"]
