# One image for every role. From the repository's root: docker build -t fedshot:local -f deploy/Dockerfile .
FROM python:3.11-slim

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /opt/fedshot

# Dependencies first, so that a change to the source rebuilds in seconds.
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['postgres'], sep='\n')" > requirements.txt \
    && pip install -q -c constraints.txt -r requirements.txt \
    && cd "$(python -c 'import site; print(site.getsitepackages()[0])')" \
    && find pandas pyarrow scipy -type d \( -name tests -o -name include \) -prune -exec rm -r {} +

# A new volume takes the owner of the folder that it is mounted on.
COPY . .
RUN pip install -q --no-deps . \
    && chmod -R a+rX . \
    && useradd --uid 10001 --user-group --no-create-home fedshot \
    && install -d -o fedshot -g fedshot -m 700 /state /outbox /parts /secrets /secrets/authority \
        /secrets/aggregator /secrets/workers /secrets/operator

USER 10001:10001
ENV FEDSHOT_OUTBOX=/outbox OPENBLAS_NUM_THREADS=1 PYTHONUNBUFFERED=1
EXPOSE 50051
# Process 1 gets only the signals that it handles, and every Python program handles this one.
STOPSIGNAL SIGINT
ENTRYPOINT ["fedshot"]
CMD ["--help"]
