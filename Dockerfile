#   docker build --tag symserve .
#   docker build --tag symserve:cuda --target cuda .

FROM python:3.11-slim AS build-cpu
COPY . /src
COPY examples/digits /opt/symserve/examples/digits
RUN python -m venv /opt/symserve && /opt/symserve/bin/pip install --no-cache-dir /src
# The build may have run under any umask.
RUN chmod -R a+rX /opt/symserve/examples /opt/symserve/lib/*/site-packages/symserve

# NVIDIA's libraries come as wheels. The container runtime mounts the driver.
FROM build-cpu AS build-cuda
RUN /opt/symserve/bin/pip install --no-cache-dir "/src[cuda]"

FROM python:3.11-slim AS base
# SageMaker passes `serve`, unpacks the model into /opt/ml/model, and may name another port.
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
ENV PATH=/opt/symserve/bin:$PATH \
    HOME=/tmp \
    SYMSERVE_HOST=0.0.0.0 \
    SYMSERVE_PATHS=/opt/ml/model
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["symserve"]
CMD ["serve"]

FROM base AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NVIDIA_VISIBLE_DEVICES=all \
    SYMSERVE_DEVICE=cuda
COPY --from=build-cuda /opt/symserve /opt/symserve

FROM base AS cpu
COPY --from=build-cpu /opt/symserve /opt/symserve
