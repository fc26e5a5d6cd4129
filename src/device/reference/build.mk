LIBRARY_SOURCES += $(wildcard src/device/reference/*.cpp src/device/reference/*/*.cpp)
