bevatron_layer(params USES comm)
