bevatron_layer(config USES train)
