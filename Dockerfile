# Builds for the builder's own platform, or for each `--platform` under emulation. hack/image.sh needs no daemon.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
# Only needed where the sources come without .git.
ARG CSI_PROVISIONER_COMMIT
RUN hack/static.sh

FROM scratch
LABEL org.opencontainers.image.title=csi-provisioner
COPY --from=build /src/target/image/csi-provisioner /csi-provisioner
# The Go image's user: drivers' sockets are usually root's. Any other works too.
USER 0
ENTRYPOINT ["/csi-provisioner"]
