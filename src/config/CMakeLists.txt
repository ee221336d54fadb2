bevatron_layer(config USES hub train)
