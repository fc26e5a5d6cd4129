#!/bin/bash
# Usage: copy_examples.sh FOLDER HOME EXECUTABLE
# Fills FOLDER with the manual, decks, job scripts and data scripts, fit for use without the checkout. They will find
# their own files under HOME, and run EXECUTABLE.
set -euo pipefail
export LC_ALL=C # Tessera sorts a pattern's matches bytewise.
folder=$(realpath -m "$1") home=$2 executable=$3
cd "$(dirname "$0")/.."

mkdir -p "$folder/scripts"
cp -r README.md CHANGELOG.md docs inputs jobs "$folder"
cp -r scripts/*.py scripts/gpu-check.sh scripts/gpu_check "$folder/scripts"
cp --parents scripts/*/*.py "$folder"

for script in jobs/*.sbatch; do
  text=$(<"$script")
  printf '%s\n' "${text//build\/bin\/tessera/"$(printf %q "$executable")"}" >"$folder/$script"
done

# The demo learns the sources, which stay behind. Joined, they are the same stream of tokens.
deck=$(<inputs/demo.ini)
for key in train validation; do
  line=$(grep "^$key = " inputs/demo.ini)
  patterns=${line#*=}
  # shellcheck disable=SC2086 # The patterns are to be expanded.
  cat ${patterns//,/} >"$folder/inputs/demo-$key.txt"
  deck=${deck/"$line"/"$key = \"$home/inputs/demo-$key.txt\""}
done
printf '%s\n' "$deck" >"$folder/inputs/demo.ini"
