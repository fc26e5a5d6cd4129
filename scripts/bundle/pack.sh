#!/bin/bash
# Usage: pack.sh EXECUTABLE ARCHIVE
# Packs the executable, mpirun and every library but glibc and NVIDIA's, for nodes that have nothing installed.
set -euo pipefail
executable=$1 archive=$2
repository=$(realpath "$(dirname "$0")/../..")
limit=$((50 << 20))

if [[ $(pkg-config --modversion ompi-c) != 4.* ]]; then
  echo "error: a bundle needs Open MPI 4, as on Debian 12 or Ubuntu 22.04 and 24.04; it then runs on newer systems" >&2
  exit 2
fi

staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT
bundle=$staging/tessera
mkdir -p "$bundle"/{bin,libexec,lib/{openmpi,pmix,c++},share}

open_mpi_folder() { ompi_info --parsable --path "$1" | cut -d: -f3; }
pmix=$(realpath "$(pkg-config --variable=libdir pmix)")

cp "$executable" "$bundle/libexec/tessera"
cp "$(command -v mpirun.openmpi)" "$bundle/libexec/mpirun"
cp "$pmix"/pmix/*.so "$bundle/lib/pmix"
for plugin in "$(open_mpi_folder pkglibdir)"/mca_*.so; do
  # Plugins for network fabrics would bring libraries that have to match the node's drivers.
  [[ $(ldd "$plugin") =~ lib(ucp|fabric|psm|ibverbs|oshmem) ]] || cp "$plugin" "$bundle/lib/openmpi"
done
cp -rL "$(open_mpi_folder pkgdatadir)" "$bundle/share/openmpi"
cp -rL "$pmix/../share/pmix" "$bundle/share/pmix"

# CBC needs a BLAS and a LAPACK. The reference ones are small, and start no threads.
system=$(pkg-config --variable=libdir cbc)
mapfile -t libraries < <(LD_LIBRARY_PATH=$system/blas:$system/lapack${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
  ldd "$bundle"/libexec/* "$bundle"/lib/*/*.so | awk '$2 == "=>" { print $3 }' | sort -u)
for library in "${libraries[@]}"; do
  case ${library##*/} in
    libc.so* | libm.so* | libmvec.so* | libdl.so* | librt.so* | libpthread.so* | libresolv.so* | libutil.so*) ;;
    libstdc++.so* | libgcc_s.so*) cp "$library" "$bundle/lib/c++" ;;
    *) cp "$library" "$bundle/lib" ;;
  esac
done

strip "$bundle/libexec/tessera"
# An executable's RPATH serves all that it loads, provided that they have no search path of their own.
patchelf --remove-rpath "$bundle"/lib/*.so* "$bundle"/lib/*/*.so
# shellcheck disable=SC2016 # The loader expands $ORIGIN.
patchelf --force-rpath --set-rpath '$ORIGIN/../lib' "$bundle"/libexec/*

cd "$repository"
install scripts/bundle/tessera.sh "$bundle/bin/tessera"
install scripts/bundle/mpirun.sh "$bundle/bin/mpirun"
cp scripts/bundle/environment.sh "$bundle/libexec"
scripts/copy_examples.sh "$bundle" . bin/tessera
cd "$OLDPWD"

tar -C "$staging" --owner=0 --group=0 -c tessera | gzip >"$staging/archive"
size=$(stat -c %s "$staging/archive")
if ((size >= limit)); then
  echo "error: the bundle is $((size >> 20)) MiB, and must stay under $((limit >> 20))" >&2
  exit 1
fi
mv "$staging/archive" "$archive"
echo "$archive: $((size >> 20)) MiB. Unpack it anywhere, and in its folder try: bin/tessera train inputs/demo.ini"
