#pragma once

namespace tessera::hdf5 {

// Lets HDF5 read what h5py's lzf filter has written. The caller holds HDF5's lock.
void register_lzf_filter();

}  // namespace tessera::hdf5
