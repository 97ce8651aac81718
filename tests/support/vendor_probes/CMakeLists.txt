# Made-up operators for what the framework offers and none of today's operators needs. The tests load them.
add_library(vendor_probes MODULE)
anypu_add_sources(vendor_probes .)
anypu_generate_vendor_ops(vendor_probes "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_definitions(vendor_probes PRIVATE AT_PER_OPERATOR_HEADERS)
target_compile_options(vendor_probes PRIVATE -O0)
target_link_libraries(vendor_probes PRIVATE anypu)
