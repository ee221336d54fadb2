find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
bevatron_layer(base)
target_link_libraries(bevatron_base PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
