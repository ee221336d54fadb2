bevatron_layer(data USES tensor)
