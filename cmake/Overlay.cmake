# The overlay's distribution metadata. Its version follows PyTorch's, as the vendor's does, and its entry point
# makes `import torch` load torch_npu wherever the overlay is on the path.
# It is an .egg-info because a wheel cannot hold a second .dist-info folder.
string(REGEX REPLACE "\\+.*" "" torch_release "${ANYPU_TORCH_VERSION}")
set(metadata "${CMAKE_CURRENT_BINARY_DIR}/torch_npu.egg-info")
file(CONFIGURE OUTPUT "${metadata}/PKG-INFO" CONTENT "Metadata-Version: 2.1
Name: torch_npu
Version: ${torch_release}
Summary: anypu's stand-in for torch_npu
")
file(CONFIGURE OUTPUT "${metadata}/entry_points.txt" CONTENT "[torch.backends]
torch_npu = torch_npu:_autoload
")
install(DIRECTORY "${metadata}" DESTINATION anypu/overlay)
