bevatron_layer(params USES backend)
