pkg_check_modules(TASK_LIBRARIES REQUIRED IMPORTED_TARGET icu-uc)
bevatron_layer(tasks USES infer LINKS PkgConfig::TASK_LIBRARIES)
